# docker build -t rollhouse . && docker run -v "$PWD:/project" -e ROLLHOUSE_URL -e ROLLHOUSE_JWT_SECRET -p 8640:8640 rollhouse
FROM python:3.12-slim AS base
WORKDIR /rollhouse
COPY pyproject.toml README.md LICENSE ./
COPY src src

FROM base AS tests
RUN pip install --no-cache-dir '.[dev]'
COPY docs docs
COPY tests tests
CMD ["pytest", "--server"]

FROM base
RUN pip install --no-cache-dir . && useradd --create-home rollhouse
USER rollhouse
WORKDIR /project
EXPOSE 8640
ENTRYPOINT ["rollhouse"]
CMD ["run", "--host", "0.0.0.0"]
