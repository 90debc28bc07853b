site_name: Tilewire
site_dir: build/site
use_directory_urls: false # so that the pages open from a folder, with no server
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
hooks: [scripts/site_hooks.py]
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # The site needs no build of the extension.
            docstring_style: null
            filters: ["!^_", "^__init__$"]
            heading_level: 1
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Kernels:
      - language.md
      - launch.md
      - fast-kernels.md
      - scheduler.md
      - tuning.md
      - export.md
      - gpu.md
      - cpu.md
      - compatibility.md
      - command-line.md
  - Communication:
      - channels.md
      - communication.md
      - nvshmem.md
      - cluster.md
      - network.md
      - debugging.md
  - Libraries:
      - ops.md
      - llama.md
      - pytorch.md
      - torch-distributed.md
      - jax.md
      - cpp.md
      - device-library.md
  - Reference: # scripts/site_hooks.py adds the modules.
      - limits.md
      - hardware.md
      - performance.md
      - changelog.md
  - Contributing:
      - development.md
      - architecture.md
      - ir.md
      - testing.md
      - benchmarks.md
