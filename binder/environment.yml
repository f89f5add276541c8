# What the course needs. nbpar itself comes from the checkout, in postBuild.
channels:
  - conda-forge
dependencies:
  - python=3.12
  # PyPI's torch is a CUDA build of several GB.
  - pytorch-cpu=2.13
  - distributed
  - matplotlib-base
  - pandas
  - pillow
  - scikit-learn
  - scipy
  - pip
