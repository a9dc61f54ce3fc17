_target_: fourdgs.render.create_renderer
name: cuda
