# A workflow for Transformer Engine's (TE's) repository that compares the code before and after a
# pull request. Copy this file to .github/workflows/, and set these repository variables:
#   GRADCHECK_REPOSITORY  the OWNER/NAME of the repository that holds gradcheck-harness
#   GRADCHECK_GPU_RUNNER  the label of a GPU runner; without it, only graph.py is checked
name: CUDA graph diff

on:
  pull_request:
    paths: ["transformer_engine/**", "!transformer_engine/jax/**", "3rdparty/**"]

permissions:
  contents: read

jobs:
  # This job runs only graph.py, on emulated graphs.
  cpu:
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
      - run: gradcheck diff --checkout te HEAD^ HEAD --device cpu --out reports/te-cpu
      - name: Fill the step summary
        if: always() && hashFiles('reports/te-cpu/comment.md') != ''
        run: cat reports/te-cpu/comment.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: gradcheck-te-cpu
          path: reports

  # This job runs the whole change. The runner's python3 must have torch, and a TE that was built
  # from a recent commit. Code from forks is kept off the runner.
  gpu:
    if: ${{ vars.GRADCHECK_GPU_RUNNER && !github.event.pull_request.head.repo.fork }}
    runs-on: ${{ vars.GRADCHECK_GPU_RUNNER }}
    timeout-minutes: 120
    steps:
      - name: Remove what an earlier run left
        run: rm -rf te venv reports base head base-source head-source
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
      - name: Install the harness beside the runner's torch and TE
        run: |
          python3 -m venv --system-site-packages venv
          venv/bin/pip install ./harness
      - name: Build both sides if the change is not only Python
        run: |
          if git -C te diff --quiet HEAD^ HEAD -- transformer_engine 3rdparty ':!*.py'; then
            printf 'BASE=te@HEAD^\nHEAD=te@HEAD\n' >> "$GITHUB_ENV"
            exit
          fi
          git -C te worktree add --detach ../base-source HEAD^
          git -C te worktree add --detach ../head-source HEAD
          for side in base head; do
            git -C "$side-source" submodule update --init --recursive
            python3 -m venv --system-site-packages "$side"
            NVTE_FRAMEWORK=pytorch "$side/bin/pip" install --no-build-isolation "./$side-source"
          done
          printf 'BASE=base\nHEAD=head\n' >> "$GITHUB_ENV"
      - run: venv/bin/gradcheck diff "$BASE" "$HEAD" --device cuda --out reports/te-gpu
      - name: Fill the step summary
        if: always() && hashFiles('reports/te-gpu/comment.md') != ''
        run: cat reports/te-gpu/comment.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: gradcheck-te-gpu
          path: reports

  # Commenting is a separate job, so that the pull request's code never runs with write permission.
  # Pull requests from forks are left out, because their token cannot comment.
  comment:
    needs: [cpu, gpu]
    if: ${{ !cancelled() && !github.event.pull_request.head.repo.fork }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: gradcheck-te-*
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
