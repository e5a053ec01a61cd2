# One collector, with its data on a volume. It needs the image of the Dockerfile, and a secret:
#   kubectl create secret generic bucketwheel --from-file=device-secret
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bucketwheel
spec:
  serviceName: bucketwheel-pods
  replicas: 1  # More need --etcd.
  selector:
    matchLabels: {app: bucketwheel}
  template:
    metadata:
      labels: {app: bucketwheel}
    spec:
      # The preStop sleep, three times --drain-timeout, and a margin.
      terminationGracePeriodSeconds: 105
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Or each start would open the files to the group.
      containers:
        - name: bucketwheel
          image: bucketwheel  # As pushed to your registry.
          args: [--device-secret-file, /secrets/device-secret]
          ports:
            - {name: devices, containerPort: 7450}
            - {name: health, containerPort: 7452}
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]  # For the Service to stop sending new connections.
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: bucketwheel}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: bucketwheel
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local  # So that the server sees each device's own address.
  selector: {app: bucketwheel}
  ports:
    - {name: devices, port: 7450, targetPort: devices}
---
# Inside the cluster only. Prometheus must reach a pod that is not ready, too.
apiVersion: v1
kind: Service
metadata:
  name: bucketwheel-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: bucketwheel}
  ports:
    - {name: health, port: 7452, targetPort: health}
