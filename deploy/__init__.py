"""What operators copy: the container image, the Helm chart, the systemd unit and the installer that uses it."""
