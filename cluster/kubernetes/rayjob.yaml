# kubectl create -f rayjob.yaml runs a study on the cluster of raycluster.yaml. Creating it again resumes the study.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: raypath-train-
spec:
  clusterSelector: {ray.io/cluster: raypath}
  entrypoint: >-  # yours
    python jobs/train.py s3://my-bucket/study.yaml compute.cpus=64 compute.gpus=4 compute.accelerator=A100
