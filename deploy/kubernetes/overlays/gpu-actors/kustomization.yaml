apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: distrl
resources: [../../base]
components: [../../components/gpu-actors]
