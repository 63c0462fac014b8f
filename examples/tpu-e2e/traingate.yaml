# On a CPU:  HF_TOKEN=not-needed traingate run --arch cpu
# On GKE:    traingate use tpu && traingate run --detach && traingate wait
name: tpu-e2e

on:
  push: {branches: [main]}
  pull_request:
  schedule: [{cron: "0 8 * * *"}]

targets:
  tpu:
    backend: kubernetes
    image: ${{ env.TORCH_XLA_IMAGE }}
    accelerator: v6e-4
    slices: 1
    queue: multislice-queue
    artifacts: gs://${{ env.ARTIFACT_BUCKET }}/e2e
    ci:
      steps:
        - uses: google-github-actions/auth@v3
          with:
            credentials_json: ${{ secrets.GCP_SA_KEY }}
        - uses: google-github-actions/setup-gcloud@v3
          with: {install_components: gke-gcloud-auth-plugin}
        - run: gcloud container clusters get-credentials "$CLUSTER" --location "$LOCATION"
          env:
            CLUSTER: ${{ vars.GKE_CLUSTER }}
            LOCATION: ${{ vars.GKE_LOCATION }}

tests:
  _e2e:
    devices: 4
    secrets: [HF_TOKEN]
    env: {XLA_IR_DEBUG: "1", XLA_HLO_DEBUG: "1"}
    timeout: 30m
    stall_timeout: 10m
    checks:
      steps: 15
      loss: {final_below: 1.0}
      step_time: {median_below: 5s}
      # The second text fails a job that fell back to the host's CPU.
      log: {contains: [Finished training run, "Hardware: ${{ arch }}"]}
      files: ["profile/**/*.trace.json*"]

  llama:
    extends: _e2e
    run: python train.py --model llama --steps 15 --profile-step 3 --profile "$TRAINGATE_OUTPUT/profile"

  mixtral:
    extends: _e2e
    run: python train.py --model mixtral --steps 15 --profile-step 3 --profile "$TRAINGATE_OUTPUT/profile"
