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
  - Running:
      - running/generating.md
      - running/bulk.md
      - running/embedding.md
      - running/vision.md
      - running/devices.md
      - running/inspecting.md
  - Quantizing:
      - quantizing/choosing-a-recipe.md
      - quantizing/converting.md
      - quantizing/calibrating.md
      - quantizing/imatrix.md
      - quantizing/evaluating.md
      - quantizing/adapters.md
      - quantizing/towers.md
      - quantizing/batch.md
  - Research:
      - research/logits.md
      - research/cache.md
      - research/activations.md
      - research/weights.md
      - research/arrays.md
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
      - reference/llama-cpp.md
      - reference/families.md
      - reference/formats.md
      - reference/quantized-checkpoints.md
      - reference/recipes.md
      - reference/tokenizers.md
      - reference/files.md
      - reference/job-files.md
      - reference/reports.md
      - reference/compatibility.md
  - Results:
      - results/quality.md
      - performance.md
      - results/calibration.md
      - results/memory.md
      - results/accelerators.md
      - results/quantizers.md
      - results/agreement.md
  - Internals:
      - internals/architecture.md
      - internals/glossary.md
      - internals/engine.md
      - internals/kernels.md
      - internals/quantizers.md
      - internals/runner.md
      - internals/adding-a-format.md
      - internals/adding-a-family.md
      - internals/adding-a-mixer.md
      - internals/testing.md
