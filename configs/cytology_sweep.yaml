# Which fusion of brightfield and fluorescence works best? On the cohort and the cells of cytology.yaml:
# raypath tune FILE
name: cytology-sweep
cohort: cohort.csv
patient: case_id
label: diagnosis
positive: cancer
output: out-sweep
bag_store: out
inputs:
  cells: {kind: scans, brightfield: brightfield, fluorescence: fluorescence}
models:
  - {model: early_fusion, retrain: true}  # trials see partition 0 only as validation; the winner then trains on it too
split: {column: partition, val_fold: 0}
tune:
  search: grid
  space:
    model: [early_fusion, late_fusion, mmtm, hccnn, cafnet]
    lr: [4e-5, 8e-5, 1.6e-4]
