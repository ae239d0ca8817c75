name: stepcheck
description: Check an LLM scheduler with the conformance suite, and put the verdicts on the job's page.

inputs:
  engine:
    description: The engine to check, as for --engine.
    required: true
  tests:
    description: The folder with the test file, from the working directory.
    default: conformance
  flags:
    description: More flags for pytest, such as -n auto --stepcheck-time=1800.
    default: ""
  python:
    description: The interpreter that has your engine. Unless it has stepcheck, this version is installed.
    default: python
  hypothesis:
    description: The version of Hypothesis to install with it. The scenarios depend on this.
    default: 6.179.0
  base:
    description: The base revision, as for --stepcheck-base. What conforms there must conform here.
    default: ""
  working-directory:
    description: The folder with your pyproject.toml.
    default: .
  report:
    description: The folder for the report and junit.xml, from the working directory.
    default: .stepcheck
  artifact:
    description: The name under which the report is uploaded, one per job. If empty, it is not.
    default: stepcheck-report

outputs:
  report:
    description: The absolute path of the report's folder.
    value: ${{ steps.check.outputs.report }}

runs:
  using: composite
  steps:
    - id: check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        STEPCHECK_ENGINE: ${{ inputs.engine }}
        STEPCHECK_TESTS: ${{ inputs.tests }}
        STEPCHECK_FLAGS: ${{ inputs.flags }}
        STEPCHECK_PYTHON: ${{ inputs.python }}
        STEPCHECK_HYPOTHESIS: ${{ inputs.hypothesis }}
        STEPCHECK_BASE: ${{ inputs.base }}
        STEPCHECK_REPORT: ${{ inputs.report }}
      run: |
        if [[ -z "$STEPCHECK_ENGINE" ]]; then
          echo "::error::The input engine is empty."
          exit 2
        fi
        if ! "$STEPCHECK_PYTHON" -P -c 'import stepcheck.plugin' 2>/dev/null; then
          "$STEPCHECK_PYTHON" -m pip install "$GITHUB_ACTION_PATH" pytest-xdist \
            "hypothesis==$STEPCHECK_HYPOTHESIS"
        fi
        mkdir -p -- "$STEPCHECK_REPORT"
        summary="$STEPCHECK_REPORT/summary.md"
        is_ours() { [[ -f "$summary" && "$(head -c 14 -- "$summary")" == "## stepcheck: " ]]; }
        if is_ours; then rm -- "$summary"; fi
        echo "report=$(cd -- "$STEPCHECK_REPORT" && pwd)" >> "$GITHUB_OUTPUT"

        status=0
        PYTEST_ADDOPTS="${PYTEST_ADDOPTS:-} $STEPCHECK_FLAGS" "$STEPCHECK_PYTHON" -m pytest \
          "$STEPCHECK_TESTS" --stepcheck-engine="$STEPCHECK_ENGINE" --stepcheck-base="$STEPCHECK_BASE" \
          --stepcheck-report="$STEPCHECK_REPORT" --junitxml="$STEPCHECK_REPORT/junit.xml" || status=$?

        if ! is_ours; then
          echo "## stepcheck: no verdict. The log has the cause." >> "$GITHUB_STEP_SUMMARY"
          echo "::error::The suite gave no verdict."
          exit $((status ? status : 2))
        fi
        most=1000000 # GitHub drops a summary of more than 1 MiB.
        if (( $(wc -c < "$summary") > most )); then
          echo "This is the start of summary.md. The report's folder has all of it."
          head -c "$most" -- "$summary" | sed '$d'
        else
          cat -- "$summary"
        fi >> "$GITHUB_STEP_SUMMARY"
        exit "$status"
    - if: always() && inputs.artifact != '' && steps.check.outputs.report != ''
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.check.outputs.report }}
        include-hidden-files: true
