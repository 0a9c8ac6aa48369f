# A workflow for Transformer Engine's repository that compares graph.py before and after a pull
# request, without a GPU. Copy this file to .github/workflows/, and set the repository variable
# GRADCHECK_REPOSITORY to the OWNER/NAME of the repository that holds gradcheck-harness.
name: graph.py diff

on:
  pull_request:
    paths: [transformer_engine/pytorch/graph.py]

permissions:
  contents: read

jobs:
  diff:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          path: te
          fetch-depth: 2  # HEAD is the merge commit, and HEAD^ is the target branch
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.GRADCHECK_REPOSITORY }}
          path: harness
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install torch ./harness
      - run: gradcheck diff --checkout te HEAD^ HEAD --known-defects --device cpu --out report
      - name: Fill the step summary
        if: always() && hashFiles('report/comment.md') != ''
        run: cat report/comment.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: graph-diff
          path: report

  # Commenting is a separate job, so that the pull request's code never runs with write permission.
  # Pull requests from forks are left out, because their token cannot comment.
  comment:
    needs: diff
    if: ${{ !cancelled() && !github.event.pull_request.head.repo.fork }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: graph-diff
      - run: gh pr comment "$NUMBER" --body-file comment.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.number }}
