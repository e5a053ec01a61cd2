site_name: Bucketwheel
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site also opens from the disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts are fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.src]
          options:
            allow_inspection: false
            extensions: [docs/site_docstrings.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            overloads_only: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Learn:
      - tutorial.md
      - concepts.md
      - paradigms.md
      - troubleshooting.md
  - Protocols:
      - protocols.md
      - protocols/teltonika.md
      - protocols/gt06.md
      - protocols/jt808.md
      - protocols/queclink.md
      - protocols/h02.md
      - protocols/gps103.md
      - protocols/tk103.md
      - protocols/wialon.md
      - protocols/ruptela.md
      - protocols/hl7.md
      - protocols/astm.md
      - protocols/syslog.md
      - protocols/relp.md
  - Build:
      - apps.md
      - storing-data.md
      - framers.md
      - pipelines.md
      - strategies.md
      - commands.md
      - jobs.md
      - locks.md
      - clients.md
      - collector.md
      - readings.md
      - forwarding.md
  - Run:
      - settings.md
      - listeners.md
      - deploying.md
      - containers.md
      - health.md
      - operating.md
      - console.md
      - known-devices.md
      - tap.md
      - trace.md
      - admin-api.md
      - limits.md
      - logs.md
      - stopping.md
      - processes.md
      - cluster.md
  - Measure:
      - load-testing.md
      - comparing.md
      - planning.md
      - performance.md
  - API reference:
      - api/server.md
      - api/clients.md
      - api/fastcore.md
      - api/paradigms.md
      - api/strategies.md
  - The project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
