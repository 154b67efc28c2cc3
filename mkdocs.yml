site_name: jaxops
site_description: Fast, exact operators for JAX
strict: true
theme:
  name: readthedocs
nav:
  - index.md
  - adopting.md
  - attention.md
  - linear-attention.md
  - models.md
  - experts.md
  - serving.md
  - training.md
  - reductions.md
  - order.md
  - sequences.md
  - porting.md
  - cpu-kernels.md
  - GPU kernels:
      - kernels.md
      - reduction-kernels.md
  - devices.md
  - ecosystem.md
  - performance.md
  - reference.md
  - architecture.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
