# `python dev.py docs` builds the site, and `mkdocs serve` shows it while you write.
site_name: nbpar
strict: true
use_directory_urls: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      auto_title: true
      auto_title_map: { Text Only: Output, Python: Cell, Bash: Terminal }
extra_css: [site.css]
plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            group_by_category: false
            merge_init_into_class: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
nav:
  - index.md
  - Guide:
      - guide/start.md
      - guide/loops.md
      - guide/dataframes.md
      - guide/pytorch.md
      - guide/large-data.md
      - guide/long-jobs.md
      - guide/trouble.md
      - guide/teaching.md
  - Reference:
      - reference/magics.md
      - reference/api.md
      - reference/maps.md
      - reference/loop.md
      - reference/sending.md
      - reference/settings.md
      - reference/random.md
      - reference/share-and-pin.md
      - reference/store.md
      - reference/jobs.md
      - reference/apply-and-joblib.md
      - reference/multiprocessing.md
      - reference/gpus.md
      - reference/cluster.md
      - reference/workers.md
      - reference/guards.md
      - reference/errors.md
      - reference/other-tools.md
      - reference/platforms.md
      - reference/performance.md
  - Internals:
      - internals/architecture.md
      - internals/development.md
      - internals/store-format.md
