site_name: rpb_jax
site_description: Train a classifier and certify its true error.
site_dir: build/site
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
hooks: [docs/flags_hook.py]
exclude_docs: "*.py\n__pycache__/"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warnings: false}
            extensions: [docs/doctest_fences.py]
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Overview: index.md
  - Start here:
      - shipping.md
      - research.md
      - validity.md
  - Look up:
      - data.md
      - guarantees.md
      - models.md
      - core.md
      - streams.md
      - runs.md
  - Evidence:
      - mathematics.md
      - results.md
  - Reference:
      - flags.md
      - api.md
  - The project:
      - upgrading.md
      - changelog.md
      - contributing.md
