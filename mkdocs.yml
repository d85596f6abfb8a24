site_name: statefx
site_description: Control flow for stateful JAX models that behaves like Python's and costs only what it runs
site_dir: build/site
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - decoder.md
      - recipes.md
      - Moving to statefx: migrating.md
      - examples.md
  - Guides:
      - when.md
      - resets.md
      - batching.md
      - experts.md
      - loops.md
      - rewrite.md
      - optax.md
      - explaining.md
      - tuning.md
      - scale.md
      - gpus.md
  - Reference:
      - terms.md
      - rules.md
      - api.md
      - api-frameworks.md
      - benchmarks.md
  - Development:
      - contributing.md
      - architecture.md

theme:
  name: material
  font: false
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features: [content.code.copy, content.tabs.link, navigation.footer, navigation.sections, toc.integrate]

markdown_extensions:
  - pymdownx.blocks.tab:
      alternate_style: true
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # A linen module's arguments are its fields, which only Flax turns into a signature.
              warn_missing_types: false
              warn_unknown_params: false
            extensions: [docs/fence_examples.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

validation:
  nav:
    omitted_files: warn
  links:
    anchors: warn
