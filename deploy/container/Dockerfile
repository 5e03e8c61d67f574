# Worker and server images, from one build. In the root of a checkout:
#
#   docker build -f deploy/container/Dockerfile --target worker -t gradsum-worker .
#   docker build -f deploy/container/Dockerfile --target server -t gradsum-server .
#
# The three bases must be the same release of Debian or Ubuntu.
ARG BUILD_BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG WORKER_BASE=nvidia/cuda:13.0.1-runtime-ubuntu24.04
ARG SERVER_BASE=ubuntu:24.04

FROM $BUILD_BASE AS build
COPY deploy/install-deps /source/deploy/
RUN /source/deploy/install-deps build
COPY . /source
ARG MESON_OPTIONS=-Dcuda=enabled
RUN meson setup /build /source --prefix /usr -Dbert=enabled -Drdma=enabled -Dtests=disabled \
        $MESON_OPTIONS \
    && meson install -C /build --destdir /staged --strip
RUN cd /staged/usr/bin \
    && /source/deploy/container/list-packages * >/worker-packages \
    && /source/deploy/container/list-packages gradsum-server gradsum-scheduler gradsum >/server-packages

FROM $SERVER_BASE AS server
COPY --from=build /server-packages /tmp/packages
RUN apt-get update -q \
    && xargs -a /tmp/packages apt-get install -qy --no-install-recommends \
    && rm -rf /tmp/packages /var/lib/apt/lists/*
COPY --from=build /staged/usr/bin/gradsum-server /staged/usr/bin/gradsum-scheduler \
    /staged/usr/bin/gradsum /usr/bin/
CMD ["gradsum-server"]

FROM $WORKER_BASE AS worker
COPY --from=build /worker-packages /tmp/packages
RUN apt-get update -q \
    && xargs -a /tmp/packages apt-get install -qy --no-install-recommends \
    && rm -rf /tmp/packages /var/lib/apt/lists/*
COPY --from=build /staged/usr /usr
ENTRYPOINT ["gradsum-worker"]
