site_name: sb3-a2c-variants
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - How-to:
      - how-to/auto.md
      - how-to/after-training.md
      - how-to/export.md
      - how-to/presets.md
      - how-to/environments.md
      - how-to/compiled-environments.md
      - how-to/a3c.md
      - how-to/long-runs.md
      - how-to/studies.md
      - how-to/own-estimator.md
  - Reference:
      - reference/variants.md
      - reference/natural-gradient.md
      - reference/from-stock.md
      - reference/studies.md
      - reference/api.md
  - Benchmarks:
      - benchmarks/auto.md
      - benchmarks/speed.md
      - benchmarks/presets.md
      - benchmarks/findings.md
  - Contributing: contributing.md

# So that the built pages also open from a folder, without a server.
use_directory_urls: false

# `--strict` turns each of these warnings into a failure.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            docstring_style: sphinx
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
