# The same environment as ./run_all.sh makes in .venv. From the checkout:
#   micromamba create -f environment.yml && micromamba run -n privacy-scalpel ./run_all.sh smoke
# The libraries come through pip: nnsight is not on conda-forge, and one list of pins serves both.
name: privacy-scalpel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r requirements.txt
