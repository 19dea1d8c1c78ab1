# `make docs` copies the pages to build/pages as they lie in the repository, so that their links work in both places.
# Zensical builds the site. It succeeds Material for MkDocs, and reads the same configuration.
site_name: fedcv
docs_dir: build/pages
site_dir: build/site

nav:
  - Home: README.md
  - Guides:
      - Recognise actions: docs/actions.md
      - Re-identify people: docs/reid.md
      - Cluster records: docs/clustering.md
      - Put a model in service: docs/service.md
      - Run real sites: docs/deployment.md
      - Protect privacy: docs/privacy.md
      - Compare a new method: docs/paper.md
  - Topics:
      - docs/running.md
      - docs/sites.md
      - docs/video.md
      - docs/backbones.md
      - docs/methods.md
      - docs/clustering-methods.md
      - docs/reports.md
      - docs/extending.md
      - docs/architecture.md
  - Results:
      - Overview: docs/results.md
      - Actions: docs/results-actions.md
      - Real scenes: docs/results-scenes.md
      - Re-identification: docs/results-reid.md
      - Clustering: docs/results-clustering.md
      - docs/performance.md
  - Reference:
      - docs/names.md
      - docs/reference/fedcv.md
      - docs/reference/video.md
      - docs/reference/fedclust.md
      - docs/reference/callbacks.md
      - docs/reference/mathematics.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md

# The site opens from file:// and asks nothing of any host: it has no web fonts, and its own shim for the search.
theme:
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra:
  generator: false
  polyfills: [docs/site/iframe-worker.js]
extra_css: [docs/site/manual.css]

markdown_extensions:
  - tables
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub makes
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [dataclasses, docs/site/reference.py]
            preload_modules: [fedcv, fedclust]
            allow_inspection: false  # the source is read, and never imported
            filters: public
            members_order: [__all__, source]
            group_by_category: false
            docstring_section_style: list
            show_root_heading: true
            separate_signature: true
            line_length: 2000  # the browser wraps signatures, so no formatter has to run
            show_source: false
            show_labels: false
            show_attribute_values: false
            merge_init_into_class: true
