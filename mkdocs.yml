site_name: Pagelocked
site_description: CUDA host memory, one measured answer at a time.
site_url: !ENV [SITE_URL, ""]
copyright: MIT licence. Every number is measured, or linked to whoever measured it.

nav:
  - Should I pin?: index.md
  - Foundations:
      - Where it lives: questions/where-pinned-memory-lives.md
      - Pinned against pageable: questions/pinned-vs-pageable.md
      - When not to pin: questions/when-not-to-pin.md
      - An async copy blocks: questions/async-copy-blocks.md
      - Portability: questions/portability.md
      - Unified addressing (UVA): questions/uva.md
      - Zero-copy or copy: questions/zero-copy-vs-copy.md
      - Tegra and Jetson caching: questions/tegra-caching.md
  - Going fast:
      - The fastest upload: questions/fast-upload.md
      - Slow downloads: questions/slow-download.md
      - Slow pinning: questions/slow-pinning.md
      - Pin an existing array: questions/pin-existing-array.md
      - Is it pinned?: questions/is-it-pinned.md
      - A pinned array in a kernel: questions/pinned-array-in-kernel.md
      - Overlap copy and compute: questions/overlap-copy-and-compute.md
  - Snippets:
      - All six: snippets/index.md
      - transfer.py: snippets/transfer.md
      - pinned_empty.py: snippets/pinned-empty.md
      - pin.py: snippets/pin.md
      - is_pinned.py: snippets/is-pinned.md
      - zero_copy.py: snippets/zero-copy.md
      - pipeline.py: snippets/pipeline.md
  - This site:
      - Method: method.md
      - Measure your own GPU: commands.md
      - Add a question or snippet: contributing.md
      - Attach a GPU runner: gpu-runner.md

exclude_docs: diagrams/
watch: [examples, snippets, results]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  favicon: assets/icon.svg
  icon: {logo: material/pin}
  features:
    - content.code.copy
    - content.tabs.link
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: custom
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: custom
      toggle: {icon: material/weather-sunny, name: Switch to light}

plugins:
  # Splitting on punctuation alone keeps API names and error codes whole.
  - search: {separator: '[\s\-,:!?=\[\]()"`/]+|\.(?!\d)|&[lg]t;'}
  - offline
  - macros: {modules: [pagelocked.rendering.macros], render_by_default: false}
  - pagelocked

markdown_extensions:
  - admonition
  - attr_list
  - md_in_html
  - toc: {permalink: true}
  - pymdownx.blocks.tab: {alternate_style: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: [!relative $config_dir]
      check_paths: true

extra:
  generator: false
  polyfills: [assets/iframe-worker.js]
  status: {unmeasured: Not measured yet}
extra_css: [assets/site.css]
extra_javascript: [assets/labels.js]
