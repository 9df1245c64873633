# The gpumem command: doctor, a traced run, and its report.
gpumem doctor
gpumem doctor --json >doctor.json
gpumem run --cache --trace demo.trace -- "$PROGRAMS/gpumem-demo" >/dev/null
gpumem report . --html demo.html --perfetto demo.json
gpumem report . --json >report.json
python3 - <<'PYTHON'
import json

statuses = {check["name"]: check["status"] for check in json.load(open("doctor.json"))["checks"]}
for name in ["interception", "ncclMemAlloc", "two processes", "descriptors"]:
    assert statuses[name] == "ok", name
traces = json.load(open("report.json"))["traces"]
assert any("ncclMemAlloc" in trace["sources"] for trace in traces)
assert any(trace["ipc"]["maps"] for trace in traces)
PYTHON
