certs:
  secrets: false                    # also TLS Secrets and cert-manager's Certificates
  hosts: false                      # also each node's files; needs image
  # endpoints: [registry.example.com:443]
  failWithin: 7d
  warnWithin: 30d
  warnCaWithin: 180d
  # at: 2027-06-01                  # by default, now
