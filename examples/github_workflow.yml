# A gate for pull requests. Copy it to .github/workflows/, and list kernrig and what your benchmarks need in
# requirements-bench.txt. To block a merge, make `gate` a required check of the branch.
#
# The job that runs the pull request's code can only read, and the job that can write runs none of that code.
# Do not change the event to `pull_request_target`, which would give a fork's code your repository's rights.
# For a GPU, name your own runner in the `runs-on` of `gate`, and require approval for the workflows of forks.
name: Benchmarks
on: pull_request
permissions: {}
concurrency:
  group: benchmarks-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0  # the merge base must be there
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: python -m pip install -r requirements-bench.txt
      - name: Compare with the merge base
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: kernrig ab "git:$BASE" . bench.yaml mlflow.enabled=false -o "$RUNNER_TEMP/comment.md"
      - name: Write the summary
        if: ${{ !cancelled() }}
        run: |
          cd "$RUNNER_TEMP"
          test -s comment.md || echo "The benchmarks gave no verdict. See the log of the job." > comment.md
          cat comment.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: comment
          path: ${{ runner.temp }}/comment.md
          overwrite: true

  comment:
    needs: gate
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: comment
      - name: Post or update the comment
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          MARK: <!-- kernrig -->
        run: |
          { echo "$MARK"; head -c 60000 comment.md; } > body.md  # GitHub limits a comment's length
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id'
          id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1)
          if [ -n "$id" ]; then
            gh api --silent --method PATCH "$issues/comments/$id" --field body=@body.md
          else
            gh api --silent --method POST "$issues/$NUMBER/comments" --field body=@body.md
          fi
