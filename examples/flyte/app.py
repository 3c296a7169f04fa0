"""Flyte's llama.cpp app on the llama-gateway image. Deploy it with `python app.py`."""

import flyte
import flyte.app
from flyteplugins.llamacpp import LlamaCppAppEnvironment

REGISTRY = "registry.example.com"  # yours

# Flyte imports this file inside the container, so the image needs the plugin. The plugin's own
# llama-cpp-fserve would come first on PATH and start llama-server without the gateway.
image = (
    flyte.Image.from_base(f"{REGISTRY}/llama-gateway:cpu")
    .clone(registry=REGISTRY, name="llama-gateway-flyte", extendable=True)
    .with_pip_packages("flyteplugins-llamacpp")
    .with_commands(["rm /opt/venv/bin/llama-cpp-fserve"])
    .with_workdir("/root")
)

app = LlamaCppAppEnvironment(
    name="llama-gateway",
    image=image,
    model_path="s3://your-bucket/models/chat",
    model_id="chat",
    extra_args="--ctx-size 8192 --parallel 4",
    resources=flyte.Resources(cpu="4", memory="8Gi", disk="20Gi"),
    scaling=flyte.app.Scaling(replicas=(1, 4), metric=flyte.app.Scaling.Concurrency(6)),
)
# Flyte runs the command in a shell and sends SIGTERM to that. With exec, the gateway gets it.
app.args = ["exec", *app.args]

if __name__ == "__main__":
    flyte.init_from_config()
    print(flyte.serve(app).url)
