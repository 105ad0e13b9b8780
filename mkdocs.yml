site_name: unilab
strict: true
hooks: [scripts/docs_site.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, unilab]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: source/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_", "^__call__$"]
            docstring_options: {warnings: false}

nav:
  - Home: index.md
  - install.md
  - tutorial.md
  - coming-from.md
  - How to:
      - own-robot.md
      - urdf.md
      - custom-rewards.md
      - terrain.md
      - sensors.md
      - curriculum.md
      - domain-randomization.md
      - custom-networks.md
      - own-learners.md
      - fine-tuning.md
      - teacher-student.md
      - motion-tracking.md
      - multi-agent.md
      - sim-to-real.md
      - multi-gpu.md
      - debugging-nans.md
      - tasks.md
      - robots.md
      - python.md
      - experiments.md
      - watching.md
  - Reference:
      - observations-and-actions.md
      - standard-tasks.md
      - configuration.md
      - training.md
      - export.md
      - diagnostics.md
      - backends.md
      - performance.md
      - api.md
  - Project:
      - architecture.md
      - contributing.md
      - changelog.md
