# The comparison of "Multimodal Data Fusion for Whole-Slide Histopathology Image Classification": five TCGA kidney and
# lung subtypes from slides and reports. Copy this file beside a cohort.csv with the columns named below.
#
# The paper masks nothing and splits once, at random. So does this file, so its scores are optimistic. For ones to
# trust, add:  inputs.report.mask=true 'split={folds: 5, by: site}'
name: mpath-net
cohort: cohort.csv
patient: case_id
label: subtype  # KIRC, KIRP, KICH, LUAD or LUSC
site: hospital
inputs:
  # model.pth is the SimCLR ResNet-18 that the README of github.com/binli123/dsmil-wsi links to.
  slide:
    kind: slide
    column: slide
    mpp: 0.5
    tile: 256
    # The published edge filter, in place of raypath's focus filter.
    edge_threshold: 15
    min_focus: 0
    encoder: dsmil
    weights: model.pth
  # This is the paper's variant V1. text_encoders.yaml compares all five.
  # Its reports were read by Amazon Textract. To send yours to AWS too, at your cost, add:
  #   inputs.report.ocr=textract inputs.report.staging=s3://BUCKET/PREFIX
  report: {kind: report, column: report, encoder: sentence-bert, mask: false, keep_tables: false}
models:
  # This one brings its text-only and slide-only forms.
  - {model: mpath_net, input_dropout: 0, batch_size: 1, standardize: false, max_pooling: published}
  - {model: mean_mil, inputs: [slide], batch_size: 1, standardize: false}
  - {model: max_mil, inputs: [slide], batch_size: 1, standardize: false, max_pooling: published}
  - {model: abmil, inputs: [slide], batch_size: 1, standardize: false}
  - {model: acmil, inputs: [slide], batch_size: 1, standardize: false}
  - {model: transmil, inputs: [slide], batch_size: 1, standardize: false}
  - {model: dsmil, inputs: [slide], batch_size: 1, standardize: false, max_pooling: published}
  - tfidf
split: {train: 0.7, val: 0.1, test: 0.2}
