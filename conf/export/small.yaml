_preset_:
  _target_: fourdgs.formats.options.preset
  name: small
