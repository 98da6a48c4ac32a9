site_name: metalearn
site_description: Exact, fast meta-learning (MAML) for PyTorch
strict: true
use_directory_urls: false  # so that the pages also open as files
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
hooks: [docs/summaries.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # classes complete their signatures and docstrings on import
            extensions: [docs/signatures.py]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: table
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - concepts.md
  - choosing.md
  - Tutorials:
      - Photographs: tutorials/photos.md
      - Texts: tutorials/text.md
      - Sounds: tutorials/sounds.md
      - A table: tutorials/table.md
      - Many series: tutorials/series.md
      - Drawings: tutorials/drawings.md
      - Reinforcement learning: tutorials/environment.md
      - A bilevel problem: tutorials/wrong-labels.md
      - Your own algorithm: tutorials/algorithm.md
  - Your data:
      - own-data.md
      - pretrained.md
      - forecasting.md
      - several-labels.md
      - deploying.md
      - correcting.md
      - protocols.md
      - datasets.md
  - Methods:
      - library.md
      - algorithms.md
      - models.md
      - reinforcement-learning.md
      - bilevel.md
      - attribution.md
      - streams.md
      - fast-weights.md
      - gradient-control.md
      - extending.md
      - migrating.md
  - Running:
      - configuration.md
      - runs.md
      - execution.md
      - scaling.md
      - troubleshooting.md
  - API reference:
      - api/training.md
      - api/algorithms.md
      - api/tasks.md
      - api/deploying.md
      - api/inner.md
      - api/layers.md
      - api/models.md
      - api/rl.md
  - Project:
      - results.md
      - architecture.md
