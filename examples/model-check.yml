# A GitHub Actions workflow: copy it to .github/workflows/. It fails a pull request that makes the
# optimised model worse, or changes an axis or a threshold, and passes one that only retrains it.
# What changed goes on the run's summary page.
#
# `export.py` is your own script; transformer_block.py will do for a trial. To make the snapshot,
# or to accept a change, run the Export and Optimise steps and then this, and commit the file:
#
#   graphopt diff model.snapshot model.opt.onnx --update
name: Model check
on: pull_request
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    defaults:
      run:
        shell: bash # with pipefail, so that `tee` does not hide the exit code
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r requirements.txt # which pins graphopt and your exporter
      - name: Export
        run: python export.py model.onnx
      - name: Optimise
        run: graphopt optimize model.onnx --target cpu
      - name: Compare
        run: |
          graphopt diff model.snapshot model.opt.onnx --markdown --ignore weights \
            --budget nodes,new-operators,lost-fusions,interface-changes \
            --budget attribute-changes,constant-changes |
            tee -a "$GITHUB_STEP_SUMMARY"
