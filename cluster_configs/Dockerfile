# The image of kubernetes.yaml. Build it from the project's root.
FROM python:3.14-slim
COPY pyproject.toml README.md /src/
COPY lakm_scale /src/lakm_scale
RUN pip install --no-cache-dir "/src[s3]" && rm -r /src && useradd --create-home --uid 1000 lakm
USER 1000
WORKDIR /home/lakm
