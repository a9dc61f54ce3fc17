_target_: fourdgs.render.create_renderer
name: gsplat_fused
