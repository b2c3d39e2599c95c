site_name: rl_lightning
use_directory_urls: false  # so that the built site also opens from a folder
exclude_docs: "*.jsonl"
hooks: [tools/reference.py]
watch: [rl_lightning, CHANGELOG.md, CONTRIBUTING.md]
theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [manual.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {warn_unknown_params: false}
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            members_order: source
nav:
  - index.md
  - Getting started: [own-environment.md, choosing.md, diagnosing.md, stable-baselines3.md]
  - Training: [command-line.md, agents.md, networks.md, environments.md, trainer.md, curricula.md]
  - After training: [tensorboard.md, checkpoints.md, sweeps.md, video-and-export.md]
  - Speed and scale: [performance.md, gpus.md, tensor-environments.md, devices.md]
  - Without a reward: [imitation.md, logs.md, rewards.md, preferences.md]
  - Sparse rewards: [hindsight.md, curiosity.md, teams.md, exploration.md, hierarchy.md]
  - Costly information: [decisions.md, metareasoning.md]
  - Tasks: [state-machines.md, dialogue.md, puzzle.md]
  - Extending it: [own-algorithm.md, architecture.md, CONTRIBUTING.md, CHANGELOG.md]
  - Results:
      - results.md
      - results/speed.md
      - results/reliability.md
      - results/exploration.md
      - results/rewards.md
      - results/logs.md
      - results/hierarchy.md
      - results/metareasoning.md
  # tools/reference.py adds the section "Reference".
