# The published misalignment experiment, on the cohort and the cells of cytology.yaml. It writes misalignment.png.
name: cytology-misalignment
cohort: cohort.csv
patient: case_id
label: diagnosis
positive: cancer
output: out-misalignment
bag_store: out
inputs:
  cells: {kind: scans, brightfield: brightfield, fluorescence: fluorescence}
models:  # With misalign_training: false, each is trained once and only its test cells are displaced.
  - {model: early_fusion, retrain: true, misalign_px: [0, 4, 8, 16]}
  - {model: late_fusion, retrain: true, misalign_px: [0, 4, 8, 16]}
  - {model: cafnet, retrain: true, misalign_px: [0, 4, 8, 16]}
split: {column: partition, val_fold: 0}
