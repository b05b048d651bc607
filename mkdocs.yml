site_name: permimp
site_description: Fast, grouped permutation feature importance for scikit-learn
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: draw_images.py
validation:
  anchors: warn
nav:
  - index.md
  - study.md
  - recipes.md
  - reading.md
  - intervals.md
  - selection.md
  - explaining.md
  - methods.md
  - inputs.md
  - speed.md
  - migrating.md
  - api.md
  - references.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warnings: false
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
