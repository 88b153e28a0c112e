# The five text encoders of "Multimodal Data Fusion for Whole-Slide Histopathology Image Classification", V1 to V5, under
# the protocol of mpath_net.yaml. Copy this file beside the same cohort.csv and model.pth.
#
# Slides are prepared once and each report is read once. Each variant brings its text-only form, and all share one
# slide-only form, v1-slide. comparisons.csv tests every pair of variants.
#
# The paper masks nothing and splits once, at random. So does this file, so its scores are optimistic. For ones to
# trust, set every `mask` to true, and add:  'split={folds: 5, by: site}'
name: text-encoders
cohort: cohort.csv
patient: case_id
label: subtype  # KIRC, KIRP, KICH, LUAD or LUSC
site: hospital
output: out-text-encoders
bag_store: out  # where mpath_net.yaml keeps its bags, so that neither repeats the other's work
inputs:
  slide:
    kind: slide
    column: slide
    mpp: 0.5
    tile: 256
    edge_threshold: 15
    min_focus: 0
    encoder: dsmil
    weights: model.pth
  sentence-bert: {kind: report, column: report, encoder: sentence-bert, mask: false, keep_tables: false}
  biobert: {kind: report, column: report, encoder: biobert, mask: false, keep_tables: false}
  clinicalbert: {kind: report, column: report, encoder: clinicalbert, mask: false, keep_tables: false}
  bio-clinicalbert: {kind: report, column: report, encoder: bio-clinicalbert, mask: false, keep_tables: false}
  pathologybert: {kind: report, column: report, encoder: pathologybert, mask: false, keep_tables: false}
models:
  - &v1
    name: v1
    inputs: [slide, sentence-bert]
    model: mpath_net
    input_dropout: 0
    batch_size: 1
    standardize: false
    max_pooling: published
  - {<<: *v1, name: v2, inputs: [slide, biobert]}
  - {<<: *v1, name: v3, inputs: [slide, clinicalbert]}
  - {<<: *v1, name: v4, inputs: [slide, bio-clinicalbert]}
  - {<<: *v1, name: v5, inputs: [slide, pathologybert]}
split: {train: 0.7, val: 0.1, test: 0.2}
