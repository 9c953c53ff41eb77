site_name: distrl
site_description: Actor-learner reinforcement learning, from a laptop to a cluster with one config

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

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
          options:
            heading_level: 3
            line_length: 88
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/index.md
      - When something is wrong:
          - how-to/it-does-not-learn.md
          - how-to/it-is-slow.md
      - Environments:
          - how-to/environments.md
          - how-to/simulators.md
          - how-to/rewards.md
          - how-to/agents.md
          - how-to/self-play.md
          - how-to/games.md
          - how-to/restoring.md
      - Models:
          - how-to/connectors.md
          - how-to/views.md
          - how-to/networks.md
          - how-to/new-algorithm.md
      - Sparse rewards:
          - how-to/hindsight.md
          - how-to/demonstrations.md
      - Runs and results:
          - how-to/runs.md
          - how-to/steering.md
          - how-to/tuning.md
          - how-to/policies.md
          - how-to/report.md
          - how-to/export.md
          - how-to/datasets.md
          - how-to/ope.md
          - how-to/capacity.md
          - how-to/migrating.md
      - More hardware:
          - how-to/gpu.md
          - how-to/distributed.md
          - how-to/learners.md
          - how-to/kubernetes.md
          - how-to/monitoring.md
  - Concepts:
      - concepts/architecture.md
      - concepts/glossary.md
      - concepts/algorithms.md
      - concepts/ppo.md
      - concepts/ddpg.md
      - concepts/dqn.md
      - concepts/alphazero.md
      - concepts/compiled-step.md
      - concepts/security.md
      - concepts/sizing.md
  - Reference:
      - reference/index.md
      - reference/commands.md
      - reference/python.md
      - reference/config.md
      - reference/metrics.md
      - reference/formats.md
      - reference/benchmarks.md
      - reference/chaos.md
