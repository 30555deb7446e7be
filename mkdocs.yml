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
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warnings: false}
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Tutorial: quickstart.md
  - The core: core.md
  - How to:
      - data.md
      - inspection.md
      - copies.md
      - pictures_and_text.md
      - guarantees.md
      - compare.md
      - serving.md
      - scikit_learn.md
      - models.md
      - losses.md
      - streams.md
      - sweeps.md
      - recipes.md
      - core_recipes.md
      - bounds.md
      - performance.md
      - reproduction.md
  - Explanation:
      - validity.md
      - methods.md
      - mathematics.md
  - Reference:
      - command_line.md
      - api.md
      - runs.md
      - glossary.md
      - changelog.md
  - Measured results:
      - results/tables.md
      - results/regression.md
      - results/images.md
      - results/pretrained.md
      - results/serving.md
      - results/models.md
      - results/core.md
      - results/streams.md
      - results/predictions.md
      - results/compare.md
      - results/reading.md
      - results/paper.md
      - results/speed.md
      - results/gpu.md
      - results/validity.md
      - results/bounds.md
  - contributing.md
