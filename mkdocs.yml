site_name: q7x2
site_description: The JAX engine for block-quantized language models
use_directory_urls: false # so that a built manual can be read from disk

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from the network

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/choosing-a-recipe.md
      - guides/converting.md
      - guides/calibrating.md
      - guides/rebalancing.md
      - guides/imatrix.md
      - guides/evaluating.md
      - guides/metadata.md
      - guides/large-models.md
      - guides/batch.md
      - guides/releasing.md
      - guides/dequantizing.md
      - guides/running.md
      - guides/chatting.md
      - guides/scoring.md
      - guides/cache.md
      - guides/embedding.md
      - guides/vision.md
      - guides/devices.md
      - guides/quantized-checkpoints.md
      - guides/arrays.md
      - guides/adapters.md
      - guides/inspecting.md
      - guides/activations.md
      - guides/editing.md
      - guides/llama-cpp.md
  - Python reference:
      - reference/python/index.md
      - reference/python/models.md
      - reference/python/arrays.md
      - reference/python/vision.md
      - reference/python/converting.md
      - reference/python/inspecting.md
      - reference/python/specs.md
  - Reference:
      - reference/commands.md
      - reference/families.md
      - reference/formats.md
      - reference/recipes.md
      - reference/tokenizers.md
      - reference/files.md
      - reference/job-files.md
      - reference/reports.md
      - reference/compatibility.md
  - Internals:
      - internals/architecture.md
      - internals/glossary.md
      - internals/engine.md
      - internals/kernels.md
      - internals/quantizers.md
      - internals/streams.md
      - internals/adding-a-format.md
      - internals/adding-a-family.md
      - internals/adding-a-mixer.md
      - internals/testing.md
  - Results:
      - results/quality.md
      - performance.md
      - results/quantizers.md
      - results/agreement.md
