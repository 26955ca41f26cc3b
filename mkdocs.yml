site_name: mdm_kernels
site_description: Exact, fast sampling for masked diffusion models
use_directory_urls: false # So that the site also opens from disk.

theme:
  name: material
  font: false # The default fetches fonts from another host.
  features: [navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/site_links.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/site_docstrings.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - Install: install.md
      - Swap your codebase's sampler: codebases.md
      - Draw tokens and decode: sampling.md
      - Choose a sampler: samplers.md
      - Load or build a model: models.md
      - Run a diffusion LLM: diffusion-llms.md
      - Cache keys and values: caches.md
      - Make fewer model calls: lookahead.md
      - Score tokens: scoring.md
      - Evaluate a model: evaluating.md
      - Audit a sampler: audit.md
      - Predict float32's bias: analysis.md
      - Run on a GPU: gpu.md
      - Run on many ranks: distributed.md
      - Compile and use threads: pytorch.md
      - Add a sampler: adding-a-sampler.md
  - Reference:
      - Options and limits: options.md
      - Command line: cli.md
      - Seeds: randomness.md
      - Performance: performance.md
      - Python API:
          - api/draws.md
          - api/steps.md
          - api/generate.md
          - api/samplers.md
          - api/schedules.md
          - api/scoring.md
          - api/models.md
          - api/compat.md
          - api/distributed.md
          - api/analysis.md
          - api/testing.md
  - Internals:
      - Exactness: exactness.md
      - The CUDA backend: cuda.md
      - The Triton backend: triton.md
      - Reproducing the paper: reproduction.md
      - Development: development.md
  - Changelog: changelog.md
