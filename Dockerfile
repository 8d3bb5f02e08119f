# keelwatch's image, for those who build with Docker. `keelwatch image push` makes the same without it.
#
#   docker build -t REF .                     the image for the cluster
#   docker build -t REF-ci --target ci .      the image for pipelines, with helmfile, helm, kubectl and Git
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release -p keelwatch
RUN ci/image-root target/release/keelwatch /root-of-image

FROM ghcr.io/helmfile/helmfile:v1.5.2 AS ci
COPY --from=build /root-of-image /opt/keelwatch
RUN libraries=$(dirname /opt/keelwatch/lib/*/libc.so.6) \
 && loader=$(find /opt/keelwatch -name 'ld-linux*') \
 && printf '#!/bin/sh\nexec %s --library-path %s /opt/keelwatch/usr/local/bin/keelwatch "$@"\n' "$loader" "$libraries" >/usr/local/bin/keelwatch \
 && chmod 755 /usr/local/bin/keelwatch \
 && keelwatch --version

FROM scratch
COPY --from=build /root-of-image /
LABEL org.opencontainers.image.licenses=Apache-2.0
ENV PATH=/usr/local/bin HOME=/tmp SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
USER 65532:65532
WORKDIR /tmp
ENTRYPOINT ["keelwatch"]
