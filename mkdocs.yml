# `zensical build --strict` reads this file.
site_name: langdims
site_dir: build/site
theme:
  font: false
nav:
  - index.md
  - Tasks:
      - guides/one-language.md
      - guides/table-1.md
      - research.md
      - guides/pod.md
      - guides/few-pairs.md
      - guides/feature.md
  - Topics:
      - steering.md
      - distilling.md
      - answering.md
      - methods.md
      - sweeps.md
      - typology.md
      - finetuning.md
      - scaling.md
      - python.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - files.md
      - results.md
      - papers.md
      - engine.md
