site_name: wgtorch
site_dir: build/site
use_directory_urls: false
hooks: [scripts/manual.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # The source is read, not imported, so torch is not needed.
            filters: ["!^_", "^__call__$", "^__init__$"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_bases: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - docs/tutorial.md
  - Guides:
      - docs/guides/export.md
      - docs/guides/variable-shapes.md
      - docs/guides/refusals.md
      - docs/guides/state.md
      - docs/guides/fp16.md
      - docs/guides/quantise.md
      - docs/guides/tasks.md
      - docs/guides/generate.md
      - docs/guides/pictures-and-speech.md
      - docs/guides/requests.md
      - docs/guides/serve.md
      - docs/guides/pictures.md
      - docs/guides/run.md
      - docs/guides/several-networks.md
      - docs/guides/browser.md
      - docs/guides/webnn.md
      - docs/guides/verify.md
      - docs/guides/ci.md
      - docs/guides/speed.md
      - docs/guides/custom-operators.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/javascript.md
      - docs/reference/cli.md
      - docs/reference/tasks.md
      - docs/reference/export.md
      - docs/reference/operators.md
      - docs/reference/verification.md
      - docs/reference/format.md
      - docs/reference/limits.md
  - Measurements:
      - docs/performance.md
      - docs/models.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/contributing/testing.md
