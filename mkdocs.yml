site_name: fedbench
site_description: Datasets and benchmarks for cross-silo federated learning in medicine
site_dir: build/manual
strict: true
use_directory_urls: false
exclude_docs: "hooks.py"
hooks: [docs/hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: { show_root_heading: true, show_source: false, filters: ["!^_"], separate_signature: false }
nav:
  - index.md
  - Tutorials:
      - tutorial-researcher.md
      - tutorial-consortium.md
      - tutorial-imaging.md
  - For researchers:
      - suite.md
      - methods.md
      - networks.md
      - outcomes.md
      - submitting.md
      - reproducing.md
      - metrics.md
  - For hospitals:
      - harmonize.md
      - advise.md
      - study.md
      - deployment.md
  - Data:
      - datasets.md
      - download/index.md
      - mixed-features.md
      - registries.md
      - adapters.md
  - Images:
      - images.md
      - nnunet.md
      - picai-data.md
      - lesion-scoring.md
  - Reference:
      - glossary.md
      - api.md
      - reference.md
      - performance.md
      - architecture.md
      - CONTRIBUTING.md
