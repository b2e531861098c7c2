# lut3, with more bits where most models need them, and a packed head and embeddings.
format: lut3
rules:
  - {layers: [q_proj, k_proj, v_proj], format: int4}
  - {layers: layers.0, format: int8}
head: int8
embeddings: int8
