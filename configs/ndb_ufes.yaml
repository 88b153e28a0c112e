# The comparison of "A Multimodal Deep Learning Pipeline for Enhanced Detection and Classification of Oral Cancer", on
# NDB-UFES (Ribeiro-de-Assis et al. 2023). Copy this file beside a cohort.csv with a row per image and the columns below.
#
# Do not expect the paper's 0.97: here no patient, image or augmented copy is on both sides of a split.
name: ndb-ufes
cohort: cohort.csv
patient: patient_id
label: diagnosis  # OSCC or leukoplakia: give the two kinds of leukoplakia one label first
# There is no `positive`, so precision, recall and F1 are macro averages, as in the paper.
inputs:
  image: {kind: image, column: path, encoder: convnext_small}
  clinical:
    kind: table
    columns: [localization, larger_size, tobacco_use, alcohol_consumption, sun_exposure, gender, skin_color, age_group]
    categorical: [age_group]
    scaling: standard
    identical_rows: same_patient  # matters if the ids are those of images
models:
  - logistic
  - knn
  - svm
  - random_forest
  - xgboost
  - {model: finetuned, backbone: inception_resnet_v2.tf_in1k}
  - {model: finetuned, backbone: tf_efficientnetv2_s.in1k}
  # These need the yolo extra, and Ultralytics' released files beside this one:
  # - {model: finetuned, backbone: yolov8n-cls.pt}
  # - {model: finetuned, backbone: yolo11n-cls.pt}
split: {folds: 5}
