# A workflow for Megatron-LM's repository that compares the code before and after a pull request,
# on a GPU. Copy this file to .github/workflows/, and set these repository variables:
#   GRADCHECK_REPOSITORY  the OWNER/NAME of the repository that holds gradcheck-harness
#   GRADCHECK_GPU_RUNNER  the label of a GPU runner
name: CUDA graph diff

on:
  pull_request:
    paths: ["megatron/**", "*.py"]

permissions:
  contents: read

jobs:
  # The runner's python3 must be able to run pretrain_gpt.py, with torch, Transformer Engine (TE),
  # pybind11 and a C++ compiler. Code from forks is kept off the runner.
  gpu:
    if: ${{ vars.GRADCHECK_GPU_RUNNER && !github.event.pull_request.head.repo.fork }}
    runs-on: ${{ vars.GRADCHECK_GPU_RUNNER }}
    timeout-minutes: 30
    steps:
      - name: Remove what an earlier run left
        run: rm -rf venv reports
      - uses: actions/checkout@v5
        with:
          path: megatron-lm
          fetch-depth: 2  # HEAD is the merge commit, and HEAD^ is the target branch
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.GRADCHECK_REPOSITORY }}
          path: harness
          persist-credentials: false
      - name: Install the harness beside the runner's torch and TE
        run: |
          python3 -m venv --system-site-packages venv
          venv/bin/pip install ./harness
      - run: venv/bin/gradcheck diff --checkout megatron-lm HEAD^ HEAD --device cuda --out reports/megatron
      - name: Fill the step summary
        if: always() && hashFiles('reports/megatron/comment.md') != ''
        run: cat reports/megatron/comment.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: gradcheck-megatron
          path: reports

  # Commenting is a separate job, so that the pull request's code never runs with write permission.
  # Pull requests from forks are left out, because their token cannot comment.
  comment:
    needs: gpu
    if: ${{ !cancelled() && !github.event.pull_request.head.repo.fork }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: gradcheck-megatron
          path: reports
          merge-multiple: true
      - name: Post each report, or update the comment that has its marker
        env:
          GH_TOKEN: ${{ github.token }}
          ISSUES: repos/${{ github.repository }}/issues
          NUMBER: ${{ github.event.number }}
        run: |
          shopt -s nullglob
          for file in reports/*/comment.md; do
            MARKER="<!-- gradcheck diff: $(basename "$(dirname "$file")") -->"
            export MARKER
            printf '%s\n%s\n' "$MARKER" "$(cat "$file")" > body.md
            id=$(gh api --paginate "$ISSUES/$NUMBER/comments" --jq '.[]
              | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARKER)))
              | .id' | tail -n 1)
            if [ -n "$id" ]; then
              gh api --silent --method PATCH "$ISSUES/comments/$id" --field body=@body.md
            else
              gh api --silent "$ISSUES/$NUMBER/comments" --field body=@body.md
            fi
          done
