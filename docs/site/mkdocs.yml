# `make docs` copies the tree to build/pages, and builds the site from there.
site_name: adamite
docs_dir: ../../build/pages
site_dir: ../../build/site
use_directory_urls: false # so that the site opens from the disk, with no server
exclude_docs: |
  __pycache__/
  /docs/site/
  /tests/data/

theme:
  name: material
  font: false # which would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - PyTorch:
      - Switching from torch: docs/pytorch.md
      - Choosing a rule: docs/choosing.md
      - An average of the weights: docs/average.md
      - Recipes: docs/recipes.md
      - Precision: docs/precision.md
      - Gradients in less memory: docs/gradients.md
      - Checkpoints: docs/checkpoints.md
      - Frameworks: docs/frameworks.md
      - Distributed: docs/distributed.md
      - Sparse gradients: docs/sparse.md
      - GPU: docs/gpu.md
      - Report: docs/report.md
  - JAX, NumPy and SciPy:
      - JAX: docs/jax.md
      - NumPy: docs/numpy-scipy.md
      - minimize: docs/minimize.md
  - Learning:
      - Learning Adam: docs/learning.md
      - trace, bias and compare: docs/explain.md
      - Practice: docs/practice.md
      - Formulas: docs/formulas.md
  - Reference:
      - API: docs/api.md
      - Troubleshooting: docs/troubleshooting.md
      - Benchmarks: docs/benchmarks.md
      - Evidence: docs/evidence.md
      - Compatibility: docs/compatibility.md
      - Upgrade steps: CHANGELOG.md
  - Extending:
      - Your own rule: docs/rules.md
      - Architecture: docs/architecture.md
      - Contributing: CONTRIBUTING.md
