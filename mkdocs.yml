# The manual as a site: `mkdocs serve`, or `mkdocs build` for build/site.
site_name: bitparity
site_description: A bit-exact conformance suite for low-precision GPU kernels
site_dir: build/site
strict: true
# So that the built pages also open straight from a folder.
use_directory_urls: false
hooks: [docs/site_files.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Its own fonts would be loaded from another host.
  font: false
  icon:
    logo: material/equal-box
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo}
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Start:
      - Overview: README.md
      - docs/installing.md
      - Tutorial: docs/tutorial.md
      - Primer and glossary: docs/primer.md
  - Guides:
      - docs/functions.md
      - docs/check-your-kernel.md
      - docs/running.md
      - docs/diagnosis.md
      - docs/report.md
      - docs/ci.md
      - docs/outside-python.md
      - docs/bench.md
      - docs/new-gpu.md
      - docs/inspect.md
      - docs/policies.md
      - docs/statistics.md
  - Operations:
      - docs/recipes.md
      - docs/scale-rules.md
      - docs/layouts.md
      - docs/fused.md
      - docs/gemms.md
      - docs/caches.md
      - docs/attention.md
      - docs/moe.md
  - How outputs are judged:
      - docs/acceptance.md
      - docs/rules.md
      - docs/intervals.md
      - docs/accumulation.md
  - Results:
      - docs/findings.md
      - docs/side-by-side.md
      - docs/libraries.md
      - Performance: docs/performance.md
  - Reference:
      - docs/api.md
      - docs/reference.md
      - docs/catalogue.md
      - docs/architecture.md
      - docs/kernels.md
      - CONTRIBUTING.md
      - CHANGELOG.md
