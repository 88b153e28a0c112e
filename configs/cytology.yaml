# The comparison of "Let it shine: Autofluorescence of Papanicolaou-stain improves AI-based cytological oral cancer
# detection". Copy this file beside a cohort.csv with the columns named below. It is work for GPUs.
#
# Partition 0 validates, and then joins the training patients. Each other partition is tested in turn.
name: cytology
cohort: cohort.csv
patient: case_id
label: diagnosis
positive: cancer
inputs:
  # For cell images that are cut already, use kind: cells, with the columns naming folders.
  cells: {kind: scans, brightfield: brightfield, fluorescence: fluorescence}
models:
  - {model: single_stream, retrain: true}  # one for each modality
  - {model: two_stream, retrain: true}
  - {model: early_fusion, retrain: true}
  - {model: late_fusion, retrain: true}
  - {model: mmtm, retrain: true}
  - {model: hccnn, retrain: true}
  - {model: cafnet, retrain: true}
  - {model: cafnet, retrain: true, co_attention: "off"}
  - {model: cafnet, retrain: true, attention_fusion: false}
  - {model: single_stream, retrain: true, colour_jitter: false}
split: {column: partition, val_fold: 0}
