certs:
  secrets: false                    # also Secrets and cert-manager's Certificates
  hosts: false                      # also each node's files; needs image
  # hostLayout: k3s                 # or rke2, kubeadm; by default, by the kubelet's version
  # endpoints: [registry.example.com:443]
  # keystorePasswordFile: passwords  # for PKCS#12; one on each line
  failWithin: 7d
  warnWithin: 30d
  warnCaWithin: 180d
  # at: 2027-06-01                  # by default, now
