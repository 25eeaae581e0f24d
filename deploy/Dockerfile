# This file has never been built: the project's tests have no Docker engine.
# From the root of a checkout: docker build -f deploy/Dockerfile -t keepwire .

FROM python:3.13 AS build
COPY . /source
RUN python -m venv /opt/keepwire \
    && REQUIRE_C_EXTENSION=1 /opt/keepwire/bin/pip install --no-cache-dir \
        --constraint /source/constraints.txt "/source[intake,postgres,redis]"

FROM python:3.13-slim
RUN useradd --system --home-dir /data keepwire && install -d -o keepwire -m 0700 /data
COPY --from=build /opt/keepwire /opt/keepwire
ENV PATH=/opt/keepwire/bin:$PATH \
    KEEPWIRE_HOST=0.0.0.0 \
    KEEPWIRE_CONSOLE_HOST=0.0.0.0 \
    KEEPWIRE_DATA_DIR=/data
USER keepwire
VOLUME /data
# For the intake, also set KEEPWIRE_INTAKE_HOST=0.0.0.0.
EXPOSE 6001 6002 6003
HEALTHCHECK CMD ["keepwire", "status"]
ENTRYPOINT ["keepwire"]
CMD ["serve"]
