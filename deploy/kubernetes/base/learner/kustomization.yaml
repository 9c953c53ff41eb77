# Apart from the base, so that several-learners can make its other ranks from the same Job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
