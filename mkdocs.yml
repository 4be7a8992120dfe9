site_name: medvcd-sdk
site_description: Med-VCD, training-free decoding against hallucination, for any vision-language model
site_dir: build/site
strict: true

# The site opens from a folder and asks no network: so no web fonts, and no `repo_url`.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra:
  generator: false

nav:
  - index.md
  - tutorial.md
  - Ask a model: [models.md, asking.md, images.md, explain.md, retrieval.md]
  - Check reports: [claims.md, review.md]
  - Calibrate: [calibration.md]
  - Compare methods:
      [method.md, baselines.md, experiments.md, datasets.md, metrics.md, harnesses.md]
  - Serve: [server.md, offline.md, privacy.md, performance.md]
  - Extend: [plugins.md, architecture.md, contributing.md]
  - Evidence: [results.md, validation.md, supported-models.md]
  - Reference: [glossary.md, commands.md, reference.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            allow_inspection: false  # Read the source; import nothing.
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false
